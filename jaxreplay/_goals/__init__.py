"""Which goal a drawn step is judged against."""
