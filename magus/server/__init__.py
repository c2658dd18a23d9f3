"""`magus serve`. A gateway speaks HTTP, and hands requests to a worker or to replicas of one."""
