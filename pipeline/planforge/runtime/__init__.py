"""What a deployment needs: the manifest, verification and loading."""
