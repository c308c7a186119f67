"""Show every report under results/ on one page, as JUnit XML and as a Markdown table."""
