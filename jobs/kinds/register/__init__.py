"""`register`: copies in checkpoints that an external tool has trained."""
