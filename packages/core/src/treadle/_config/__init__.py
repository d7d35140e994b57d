"""From a TOML file to a trainer."""
