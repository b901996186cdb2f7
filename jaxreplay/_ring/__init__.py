"""What the parts build on: slots, episodes, starts, indices, and checks of steps and settings."""
