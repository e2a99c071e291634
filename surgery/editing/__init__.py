"""The editors: from facts to a low-rank update that is rounded, judged and committed."""
