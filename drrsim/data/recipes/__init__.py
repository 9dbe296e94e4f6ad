"""Recipes: what a training sample shows, as validated settings."""

from drrsim.data.recipes.recipe import BUILT_IN, Recipe

__all__ = ["BUILT_IN", "Recipe"]
