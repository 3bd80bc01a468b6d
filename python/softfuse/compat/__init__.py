"""Other libraries' calls, with their arguments, defaults and conventions. See docs/migrating.md."""
