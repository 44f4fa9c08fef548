"""What a sweep's results show: means, paired changes, and verdicts on claims."""
