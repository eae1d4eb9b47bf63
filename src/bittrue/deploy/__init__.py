"""File writers, runtime runners and verification."""
