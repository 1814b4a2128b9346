"""What a long search gains over the default one."""
