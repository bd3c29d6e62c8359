"""Everything that a run writes or shows while it trains."""
