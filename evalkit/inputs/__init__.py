"""The user's files: tables, request logs, price lists, and the workload that they describe."""
