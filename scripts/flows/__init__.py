"""What knows a kind of model or workload. The scripts call these; nothing here is public."""
