"""What quantizing costs: comparison with fp32, and the choice of formats under a budget."""
