"""The rules. To add one, write a function under `@rule` in any module here."""
