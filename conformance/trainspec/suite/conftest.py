from trainspec.suite.fixtures import checker, implementation, target

__all__ = ["checker", "implementation", "target"]
