"""Watches PyTorch and writes records. Every hook and patch is owned here."""
