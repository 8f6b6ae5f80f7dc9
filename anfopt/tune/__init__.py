"""`--tune`: timing rival plans and kernels on this machine."""
