"""Raw records to message trees and passages, a file per format."""
