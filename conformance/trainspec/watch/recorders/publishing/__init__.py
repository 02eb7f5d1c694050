"""Holds back what a watched script would publish. Downloads go through."""
