"""One class for each runtime. Those that are extras import their package only when used."""
