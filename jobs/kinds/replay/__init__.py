"""`replay`: renders recorded episodes again in high quality."""
