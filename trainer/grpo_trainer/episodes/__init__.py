"""Episodes, of environments and of workflows: playing them, and turning them into sequences to train on."""
