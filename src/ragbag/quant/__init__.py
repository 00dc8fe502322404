"""From fp32 to the stored formats, and what that costs."""
