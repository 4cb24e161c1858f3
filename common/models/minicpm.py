"""MiniCPM-V takes the general route, but writes before each image or video which one it is."""

from common.models.general_processor import GeneralProcessor


class MiniCpmProcessor(GeneralProcessor):
    def numbered(self, text: str, earlier: int) -> str:
        start, end = self.reference.image_id_start_token, self.reference.image_id_end_token
        return text.replace(f"{start}0{end}", f"{start}{earlier}{end}", 1)
