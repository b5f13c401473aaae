"""The plan: one variant of each operation, chosen for the least time within the budgets."""
