"""Adapters for other libraries. Import the one that you need: none is loaded by default."""
