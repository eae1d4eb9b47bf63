"""What each runtime demands, as data."""
