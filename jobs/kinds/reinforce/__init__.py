"""`reinforce`: RL fine-tuning with GRPO."""
