"""This project's own implementation."""

from trainlib import *  # noqa: F403
