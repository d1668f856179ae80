"""What every HTTP client and server of ours builds on."""
