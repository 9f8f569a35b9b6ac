"""The state of runs in the database: claims, scheduling, stopping and retrying, and waking workers."""
