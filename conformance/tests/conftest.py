def pytest_ignore_collect(config):
    """In a checkout, `pytest --target=T` is the same run as `trainspec run --target T`."""
    return True if config.getoption("trainspec_target") and not config.option.file_or_dir else None
