"""What runs inside the training pods: data, rollouts, rewards and checkpoints."""
