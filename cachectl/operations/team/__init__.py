"""What is done with the team's remote: fetching at a miss, pushing, and keeping it in order."""
