"""What a call records: the terms, their gradient norms, and their trip to the host."""
