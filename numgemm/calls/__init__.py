"""What every call needs: where its arrays are, where it runs, and its post-ops."""
