"""Works out the commands of a shell script without running any of it."""
