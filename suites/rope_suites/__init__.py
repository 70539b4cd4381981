"""The built-in parameter grids, as TOML files."""
