"""Measurements of named modules in any torch model: census, severance and turnover."""
