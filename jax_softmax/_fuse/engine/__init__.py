"""Plans a traced function with the rules, and runs the plan."""
