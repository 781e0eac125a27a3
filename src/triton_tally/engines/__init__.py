"""The engines. Each is a package with a `build` module and an `engine` module, imported only when used."""
