"""Monte Carlo simulation of spiked models."""
