"""Everything that is done without labels."""
