"""`ramet dashboard`. It reads run directories, and nothing else."""
