"""Where a revision came from: the graph, its drawing, and its CycloneDX and in-toto documents."""
