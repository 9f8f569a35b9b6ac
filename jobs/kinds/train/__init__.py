"""`train`: trains one of Rollyard's models, a controller on a vision-language model, or a recipe's model."""
