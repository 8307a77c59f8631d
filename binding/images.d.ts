export interface ImageCalls {}
