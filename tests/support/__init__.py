"""What the tests share: processes, a loopback Hub, and independent references."""
