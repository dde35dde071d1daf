__version__ = "0.2.0"


def installed_versions(*packages: str) -> dict[str, str | None]:
    """Each package's version from its metadata, without importing it. None if it is not installed."""
    from importlib.metadata import distributions  # it is slow to import, and `--help` needs this module

    return {name: next((each.version for each in distributions(name=name)), None) for name in packages}
