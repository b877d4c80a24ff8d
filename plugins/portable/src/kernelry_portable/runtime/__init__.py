"""What shader backends share: buffers, programs, launches and their caches."""
