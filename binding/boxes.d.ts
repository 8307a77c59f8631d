export interface BoxCalls {}
