"""Moving a version of the policy from the trainer to engines in other processes."""
