"""Recipes, which tell Rollyard how to train, serve or evaluate with an external tool."""
